"""`export.optimize`: the fastest or smallest ONNX file that keeps the monitored metric."""
