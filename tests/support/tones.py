"""Spells texts in tones, with a model that reads them back, so that its transcripts are known beforehand."""

import csv

import numpy as np
import soundfile
import torch
from torch import nn

RATE = 8000
FRAME = 200
VOCABULARY = ["<blank>", "|", "a", "b", "c"]
PITCHES = {" ": 400, "a": 800, "b": 1200, "c": 1600}


def speak(text, rate=RATE, level=0.5):
    """Each letter is two frames of its tone, and then a frame of silence."""
    frame = round(FRAME * rate / RATE)
    time = np.arange(2 * frame) / rate
    parts = [[level * np.sin(2 * np.pi * PITCHES[letter] * time), np.zeros(frame)] for letter in text]
    return np.concatenate([part for pair in parts for part in pair]).astype(np.float32)


class ToneReader(nn.Module):
    """Gives CTC logits. A tone is heard if its amplitude is above 0.1."""

    def __init__(self):
        super().__init__()
        phases = 2 * np.pi * torch.tensor(list(PITCHES.values()))[:, None] * torch.arange(FRAME) / RATE
        self.filters = nn.Conv1d(1, 2 * len(PITCHES), FRAME, FRAME, bias=False)
        self.filters.weight.data = torch.cat([phases.sin(), phases.cos()])[:, None] * 2 / FRAME

    def forward(self, waveforms):
        sines, cosines = self.filters(waveforms[:, None]).chunk(2, dim=1)
        return 20 * nn.functional.pad(torch.hypot(sines, cosines).transpose(1, 2), (1, 0), value=0.1)


def write_folder(folder, rows, header=("file_name", "text", "speaker")):
    """Each row is a file's name, what is spoken in it, and then the other cells of metadata.csv."""
    folder.mkdir(exist_ok=True)
    for name, spoken, *_ in rows:
        (folder / name).parent.mkdir(exist_ok=True)
        soundfile.write(folder / name, speak(spoken) if isinstance(spoken, str) else spoken, RATE)
    if header:
        with (folder / "metadata.csv").open("w", newline="") as file:
            csv.writer(file).writerows([header, *([name, *cells] for name, _, *cells in rows)])
    return folder
