# Fine-tunes a language model by LoRA. DATA is a JSON Lines, CSV or Parquet file with the columns
# prompt and completion, messages, or text. MODEL is another causal model of transformers.
name: causal_lm
model:
  target: trainrelay.model_zoo.language.model:causal_lm
  args:
    name: &model "${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}"
    lora: {r: 8, lora_alpha: 16}
    gradient_checkpointing: false
warm_start:
  from: {model: *model}
  allow_missing: ["*.lora_*"]
objective: {target: trainrelay.model_zoo.language.objective:NextToken}
data:
  prepare:
    target: trainrelay.model_zoo.language.data:prepare
    args: {path: "${DATA}"}
  train:
    target: trainrelay.model_zoo.language.data:Examples
    args: {path: "${DATA}", samples: $data.train, processor: $processor, max_length: &length "${MAX_LENGTH:-1024}"}
  val:
    target: trainrelay.model_zoo.language.data:Examples
    args: {path: "${DATA}", samples: $data.val, processor: $processor, max_length: *length}
  collate: {ref: trainrelay.model_zoo.language.data:pad}
  batch_size: 8
  val_batch_size: 8
train:
  epochs: 3
  optimizer:
    target: trainrelay.model_zoo.optim:grouped
    args: {model: $model, lr: 3e-4, weight_decay: 0.0}
  scheduler:
    target: trainrelay.model_zoo.optim:WarmupCosine
    args: {total_steps: $total_steps}
  clip_norm: 1
export:
  generation: true
  files:
    - {target: trainrelay.model_zoo.language.model:save_adapter, args: {model: $model}}
processor:
  target: trainrelay.model_zoo.processors.generation:TextGenerator
  args: {chat: $data.chat}
  files:
    - {target: trainrelay.model_zoo.processors.generation_files:save_generation_files, args: {name: *model}}
  requirements: [tokenizers, jinja2]
promote: {alias: champion}
