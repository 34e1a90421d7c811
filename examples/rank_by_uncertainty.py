"""Rank sentences by how much a sentiment model's sub-networks disagree about them.

Usage: python rank_by_uncertainty.py [SENTENCE ...]

It needs PyTorch and transformers, and downloads a model of 270 MB.
"""

import sys

from transformers import AutoModelForSequenceClassification, AutoTokenizer

import fastdrop.torch

MODEL_NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DEFAULT_SENTENCES = [
    "A wonderful film, from start to finish.",
    "Two hours that I will never get back.",
    "It was not as bad as I had feared.",
    "The film is two hours long.",
    "Lovely to look at, but nothing happens.",
    "Dull, clumsy and far too long.",
]

sentences = sys.argv[1:] or DEFAULT_SENTENCES
model = AutoModelForSequenceClassification.from_pretrained(MODEL_NAME)
tokens = AutoTokenizer.from_pretrained(MODEL_NAME)(sentences, padding=True, return_tensors="pt")

prediction = fastdrop.torch.predict(lambda x: model(**x).logits, tokens, logits=True, rng=0)

print("mutual information  P(positive)  sentence")
for row in prediction.mutual_information.argsort()[::-1]:
    uncertainty, positive = prediction.mutual_information[row], prediction.mean[row, 1]
    print(f"{uncertainty:18.3f}  {positive:11.1%}  {sentences[row]}")
