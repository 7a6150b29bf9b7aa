"""Loads a model, and runs it on batches of data.

`load_model` (loader.py) turns a specification such as "timm:resnet18" into a `Model`: a module together with its
preprocessing. Each source of models has its own file or package: hubs.py, huggingface.py, onnx/ and zoo/.
checkpoint_file.py reads a weights file, and weights.py finds the model's weights in it.

`ModelRunner` (runner.py) runs a `Model`. It finds the format in which the module takes its inputs (input_format.py
tries the candidates that input_layout.py lists), has a `Preprocessor` make the tensors, and undoes every change to
the module (module_state.py).
"""
