"""Turns a model and a batch into named activations. All hook handling lives here."""
