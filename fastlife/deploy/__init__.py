"""From a learner to ONNX files. Nothing is put in place until ONNX Runtime has agreed with PyTorch."""
