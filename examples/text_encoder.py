"""A Lightning project as it might be without Kernwerk: made-up reviews, and a pretrained text encoder.

It needs `transformers`. From this folder:

    kernwerk train data._target_=text_encoder.Reviews model._target_=text_encoder.Classifier \
        loss=hsic solver.lr=0.0001 trainer.max_epochs=2
"""

import random

import torch
from pytorch_lightning import LightningDataModule
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"

# For each class, the words of training and then those of the test, which only pretraining can relate.
OPINIONS = [
    (["awful", "poor", "dreadful", "disappointing", "bad"], ["terrible", "horrible", "lousy"]),
    (["superb", "great", "delightful", "impressive", "good"], ["excellent", "wonderful", "fantastic"]),
]
SUBJECTS = (["film", "novel", "album", "concert"], ["hotel", "meal", "laptop"])
FRAMES = ["The {} was {}.", "I found the {} quite {}.", "My sister said on Monday that the {} had been {}."]


def reviews(count, is_test, seed):
    draw = random.Random(seed).choice
    labels = [number % 2 for number in range(count)]
    return [(draw(FRAMES).format(draw(SUBJECTS[is_test]), draw(OPINIONS[k][is_test])), k) for k in labels]


class Reviews(LightningDataModule):
    def setup(self, stage):
        self.tokenizer = AutoTokenizer.from_pretrained(ENCODER)

    def collate(self, items):
        texts, labels = zip(*items, strict=True)
        batch = self.tokenizer(list(texts), padding=True, return_tensors="pt")
        return {**batch, "labels": torch.tensor(labels), "text": texts}

    def train_dataloader(self):
        return DataLoader(reviews(256, False, 0), 32, shuffle=True, collate_fn=self.collate)

    def val_dataloader(self):
        return DataLoader(reviews(64, False, 1), 32, collate_fn=self.collate)

    def test_dataloader(self):
        return DataLoader(reviews(128, True, 2), 32, collate_fn=self.collate)

    def predict_dataloader(self):
        return self.test_dataloader()


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(ENCODER).train()
        self.head = nn.Linear(self.encoder.config.hidden_size, 2)

    def forward(self, input_ids, attention_mask):
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        weights = attention_mask[..., None] / attention_mask.sum(1)[:, None, None]
        return self.head((states * weights).sum(1))
