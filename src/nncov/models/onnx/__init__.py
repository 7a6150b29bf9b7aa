"""Runs ONNX files through onnxruntime, and gets at their layers.

loader.py reads a file into an `OnnxModule` (module.py), which nncov calls like any torch module. Hooks cannot see
inside onnxruntime, so graph.py adds an output to the graph for each layer instead. inputs.py fits a batch to the
graph's inputs, and labels.py reads the classes of a graph that returns labels.
"""
