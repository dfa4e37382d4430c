"""A user's Lightning project on made-up text: tokens of varying length, a mask, tags and further items."""

import torch
from pytorch_lightning import LightningDataModule
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

WORDS = 12


def texts(count, seed):
    """The class is whether word 1 is more frequent than word 2. The tags say which of words 1 to 3 occur."""
    generator, items = torch.Generator().manual_seed(seed), []
    for number in range(count):
        ids = torch.randint(1, WORDS, (3 + number * 7 // count,), generator=generator)
        ids[0] = 1 + number % 2
        counts = ids.bincount(minlength=WORDS)
        items.append(
            {
                "ids": ids,
                "label": int(counts[1] > counts[2]),
                "tags": (counts[1:4] > 0).long(),
                "site": number % 3,
                "age": 20 + number * 0.37 % 50,
                "text": " ".join(map(str, ids.tolist())),
            }
        )
    return items


def pad(items):
    """To the longest text of the batch."""
    ids = pad_sequence([item["ids"] for item in items], batch_first=True)
    others = default_collate([{key: item[key] for key in item if key != "ids"} for item in items])
    return {"ids": ids, "mask": ids > 0, **others}


class Texts(LightningDataModule):
    def __init__(self, rows=192):
        super().__init__()
        self.rows = rows

    def train_dataloader(self):
        return DataLoader(texts(self.rows, 0), 32, shuffle=True, collate_fn=pad)

    def val_dataloader(self):
        return DataLoader(texts(64, 1), 32, collate_fn=pad)

    def test_dataloader(self):
        return DataLoader(texts(96, 2), 32, collate_fn=pad)

    def predict_dataloader(self):
        return DataLoader([{"ids": item["ids"]} for item in texts(96, 2)], 32, collate_fn=_pad_ids)


def _pad_ids(items):
    ids = pad_sequence([item["ids"] for item in items], batch_first=True)
    return {"ids": ids, "mask": ids > 0}


class Net(nn.Module):
    default_lr = 0.03

    def __init__(self, outputs=2):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, 16), nn.Linear(16, outputs)

    def forward(self, ids, mask):
        assert (ids.dtype, mask.dtype) == (torch.long, torch.bool)
        return self.head((self.words(ids) * mask[..., None]).sum(1).div(3).tanh())
