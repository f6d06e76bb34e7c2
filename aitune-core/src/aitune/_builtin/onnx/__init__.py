"""The conversion to ONNX that backends share."""
