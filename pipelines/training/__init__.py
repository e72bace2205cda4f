"""Finetuning. It needs torch, transformers and peft, and neither MLflow nor DVC."""
