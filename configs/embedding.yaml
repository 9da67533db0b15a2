# Fine-tunes all-MiniLM-L6-v2 for search. DATA is a CSV, JSON Lines or Parquet file with the columns
# query and positive. MODEL is another model of the sentence-transformers library.
name: embedding
model:
  target: trainrelay.model_zoo.embedding.model:TextEmbedder
  args: {name: &model "${MODEL:-sentence-transformers/all-MiniLM-L6-v2}"}
warm_start:
  from: {model: *model}
  into: transformer
  allow_missing: [transformer.pooler]  # the embedding does not use it
data:
  prepare:
    target: trainrelay.model_zoo.embedding.pairs:prepare
    args: {path: "${DATA}", query: query, positive: positive}
  train:
    target: trainrelay.model_zoo.embedding.pairs:Pairs
    args: {path: "${DATA}", samples: $data.train}
  val:
    target: trainrelay.model_zoo.embedding.pairs:PairTexts
    args: {path: "${DATA}", samples: $data.val}
  collate:
    target: trainrelay.model_zoo.embedding.collate:TokenizeTexts
    args: {name: *model}
  batch_size: 64
objective: {target: trainrelay.model_zoo.embedding.objective:InBatchNegatives}
train:
  epochs: 3
  optimizer:
    target: trainrelay.model_zoo.optim:grouped
    args: {model: $model, lr: 3e-5, weight_decay: 0.01}
  scheduler:
    target: trainrelay.model_zoo.optim:WarmupCosine
    args: {total_steps: $total_steps, warmup: 0.1}
  clip_norm: 1
processor:
  target: trainrelay.model_zoo.processors.embedding:TextEmbedding
  args: {prompts: $collate.prompts, unpooled: $collate.unpooled}
  files:
    - target: trainrelay.model_zoo.embedding.collate:save_tokenizer
      args: {name: $collate.name, max_length: $collate.max_length}
  requirements: [tokenizers]
  optional: true
promote: {alias: champion, group_by: pair_group}
