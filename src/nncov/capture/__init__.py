"""Turns a model and a batch of inputs into activations: one value for each input and neuron.

`ActivationExtractor` (extractor.py) is the way in. A forward pass becomes activations in four steps.

1. `ForwardTracer` (tracer.py) watches the pass, and reports each layer's output as soon as it exists. All hook
   handling lives there. layer_types.py says what counts as a layer, and layer_names.py gives each a stable name.
2. Before the first batch, a few trial passes show which layers run and which axis of each holds the batch
   (`ShapeProbe`, shape_probe.py). Together with the user's choice of layers, that makes the `CapturePlan` (plan.py).
3. In every later pass, an `ActivationCollector` (collector.py) reduces each selected output at once to an
   (inputs, neurons) tensor, so that no feature map is kept. It leaves out the padding that padding.py has found.
4. The extractor lets the task read the model's output, and returns `Activations` (activations.py).

Around these, suite_reader.py opens data for a model, batches.py decides which inputs run together, and blocks.py
gathers small batches into the large blocks that criteria prefer.

The model always runs the operations that its owner wrote. Capture only watches.
"""
