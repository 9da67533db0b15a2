# Each model is a name in one library, or a class of code/patterns.py. `inputs` are the arguments of
# its forward: see code/rows.py.
vision:
  ResNet-18: {torchvision: resnet18, inputs: &image {x: [3, 32, 32]}}
  SqueezeNet: {torchvision: squeezenet1_1, inputs: *image}
  DenseNet:
    torchvision: DenseNet
    args: {growth_rate: 4, block_config: [2, 2], num_init_features: 8}
    inputs: *image
  MobileNetV2:
    torchvision: MobileNetV2
    args: {width_mult: 0.25, inverted_residual_setting: [[1, 16, 1, 1], [4, 24, 2, 2]]}
    inputs: *image
  ShuffleNetV2:
    torchvision: ShuffleNetV2
    args: {stages_repeats: [2, 1, 1], stages_out_channels: [8, 8, 16, 16, 16]}
    inputs: *image
  ViT:
    torchvision: VisionTransformer
    args: {image_size: 32, patch_size: 8, num_layers: 1, num_heads: 2, hidden_dim: 16, mlp_dim: 32}
    inputs: *image
  Swin:
    torchvision: SwinTransformer
    args: {patch_size: [4, 4], embed_dim: 8, depths: [2], num_heads: [2], window_size: [4, 4]}
    inputs: *image
  EfficientNet: {timm: test_efficientnet, inputs: *image}
  ConvNeXt: {timm: test_convnext, inputs: *image}
  NFNet: {timm: test_nfnet, inputs: *image}
  EVA-02:
    timm: eva02_tiny_patch14_224
    args: {img_size: 32, patch_size: 8, depth: 1, embed_dim: 24}
    inputs: *image
  XCiT: {timm: xcit_nano_12_p16_224, args: {depth: 1, embed_dim: 32}, inputs: *image}
  MLP-Mixer:
    timm: MlpMixer
    args: {img_size: 32, patch_size: 8, num_blocks: 1, embed_dim: 16}
    inputs: *image
  DINOv2:
    transformers: Dinov2ForImageClassification
    args: {image_size: 32, patch_size: 8}
    inputs: &pixels {pixel_values: [3, 32, 32]}
  SegFormer:
    transformers: SegformerForSemanticSegmentation
    args:
      num_encoder_blocks: 2
      depths: [1, 1]
      hidden_sizes: [8, 16]
      num_attention_heads: [1, 2]
      sr_ratios: [2, 1]
      decoder_hidden_size: 16
    inputs: *pixels
  YOLOS:
    transformers: YolosForObjectDetection
    args: {image_size: [48, 48], patch_size: 8, num_detection_tokens: 4}
    inputs: *pixels
  U-Net: {pattern: UNet, inputs: *image}
  pyramid pooling: {pattern: PyramidPooling, inputs: *image}
text:
  BERT:
    transformers: BertForSequenceClassification
    inputs: &text {input_ids: tokens, attention_mask: mask}
  DistilBERT: {transformers: DistilBertForSequenceClassification, args: {hidden_dim: 32}, inputs: *text}
  DeBERTa-v2:
    transformers: DebertaV2ForSequenceClassification
    args: {relative_attention: true, pos_att_type: [c2p, p2c], position_buckets: 8}
    inputs: *text
  ModernBERT:
    transformers: ModernBertForSequenceClassification
    args: {num_hidden_layers: 2, local_attention: 4, cls_token_id: 1, sep_token_id: 2}
    inputs: *text
  FNet: {transformers: FNetForSequenceClassification, inputs: {input_ids: tokens}}
  GPT-2: {transformers: GPT2LMHeadModel, inputs: *text}
  Llama: {transformers: LlamaForSequenceClassification, inputs: *text}
  T5 encoder: {transformers: T5EncoderModel, args: {d_kv: 8, d_ff: 32}, inputs: *text}
  Mixtral: {transformers: MixtralForSequenceClassification, args: {num_local_experts: 4}, inputs: *text}
  Qwen3-MoE:
    transformers: Qwen3MoeForCausalLM
    args: {num_experts: 4, num_experts_per_tok: 2, moe_intermediate_size: 16}
    inputs: *text
  GPT-OSS:
    transformers: GptOssForSequenceClassification
    args: {num_local_experts: 4, num_experts_per_tok: 2, head_dim: 8, sliding_window: 4}
    inputs: *text
  Mamba: {transformers: MambaForCausalLM, args: {state_size: 4}, inputs: *text}
  BART:
    transformers: BartForConditionalGeneration
    args: {decoder_layers: 1, decoder_attention_heads: 2, encoder_ffn_dim: 32, decoder_ffn_dim: 32}
    inputs: *text
  text CNN: {pattern: TextCnn, inputs: &tokens {tokens: tokens}}
audio:
  wav2vec 2.0:
    transformers: Wav2Vec2ForSequenceClassification
    args:
      conv_dim: [8, 8]
      conv_stride: [4, 2]
      conv_kernel: [8, 3]
      num_conv_pos_embeddings: 8
      num_conv_pos_embedding_groups: 2
    inputs: {input_values: [400]}
  Whisper encoder:
    transformers: WhisperForAudioClassification
    args: {num_mel_bins: 8, max_source_positions: 10, encoder_ffn_dim: 32, num_key_value_heads: null}
    inputs: {input_features: [8, 20]}
  AST:
    transformers: ASTForAudioClassification
    args: {num_mel_bins: 26, max_length: 36}
    inputs: {input_values: [36, 26]}
  spectrogram CNN: {pattern: Spectrogram, inputs: {x: [256]}}
recurrent:
  packed BiLSTM: {pattern: PackedBiLstm, inputs: &packed {tokens: tokens, lengths: length}}
  packed GRU with attention: {pattern: PackedGruWithAttention, inputs: *packed}
  LSTM tagger: {pattern: LstmTagger, inputs: *tokens}
  GRU cell decoder: {pattern: CellDecoder, inputs: {x: [6, 3]}}
recommenders:
  DeepFM: {pattern: DeepFm, inputs: {ids: ids, x: [6]}}
  DLRM: {pattern: Dlrm, inputs: {ids: ids, history: tokens, x: [6]}}
  SASRec: {pattern: SasRec, inputs: *tokens}
  binned features: {pattern: BinnedFeatures, inputs: &row {x: [6]}}
  rare events at 2e-5: {pattern: RareEvents, args: {logit: -10.8}, inputs: *row}
  rare events at 1e-8: {pattern: RareEvents, args: {logit: -18.4}, inputs: *row}
time series:
  TCN: {pattern: Tcn, inputs: &series {x: [24, 3]}}
  robust forecaster: {pattern: RobustForecaster, inputs: *series}
  Fourier filter: {pattern: FourierFilter, inputs: *series}
  PatchTST:
    transformers: PatchTSTForPrediction
    args: {num_input_channels: 3, context_length: 24, patch_length: 6, patch_stride: 6, ffn_dim: 32, loss: mse}
    inputs: {past_values: [24, 3]}
