# Fine-tunes DistilBERT. DATA is a CSV or JSON Lines file with the columns text and label.
# MODEL is another text encoder of the transformers library.
name: text_classifier
model:
  target: trainrelay.model_zoo.hub_models:text_classifier
  args: {name: &model "${MODEL:-distilbert/distilbert-base-uncased}", classes: $data.num_classes}
warm_start:
  from: {model: *model}
  allow_missing: [pre_classifier, classifier, "*pooler", score, sequence_summary, logits_proj]
data:
  prepare:
    target: trainrelay.model_zoo.text_table:prepare
    args: {path: "${DATA}", text: text, label: label}
  train:
    target: trainrelay.model_zoo.text_table:TextTable
    args: {path: "${DATA}", samples: $data.train, classes: $data.classes}
  val:
    target: trainrelay.model_zoo.text_table:TextTable
    args: {path: "${DATA}", samples: $data.val, classes: $data.classes}
  collate:
    target: trainrelay.model_zoo.hub_models:Tokenize
    args: &tokenizer {name: *model, max_length: 256}
  batch_size: 32
train:
  epochs: 3
  optimizer:
    target: trainrelay.model_zoo.optim:grouped
    args: {model: $model, lr: 1e-4, weight_decay: 0.01, layer_decay: 0.85}
  scheduler:
    target: trainrelay.model_zoo.optim:WarmupCosine
    args: {total_steps: $total_steps}
  clip_norm: 1
export:
  files:
    - {target: trainrelay.model_zoo.hub_models:save_tokenizer, args: *tokenizer}
processor:
  target: trainrelay.model_zoo.processors.text:TextClassifier
  args: {classes: $dataset.classes}
  files:
    - target: trainrelay.model_zoo.hub_models:save_tokenizer
      args: {name: $collate.name, max_length: $collate.max_length}
  requirements: [tokenizers]
  optional: true
promote: {alias: champion}
