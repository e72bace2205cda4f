"""The words that a report may use, and what they mean. A page explains those that it has."""

import re

_TERMS = {
    "On arrival": "Each labelled row is answered by the served model before anything learns from it. That is the score "
    "that the model's users got.",
    "Stale": "A model is stale when it does worse on newer text than on the text of its own period.",
    "Staged": "A version that was trained, and is not served, since it did worse than the one that is.",
    "Held": "A batch of rows that looks wrong is kept, and not learnt from, until a person accepts it.",
    "Macro F1": "A classifier's score from 0 to 100, in which every label counts alike. Higher is better.",
    "ROUGE-L": "How much of a summary matches the reference, from 0 to 100. Higher is better.",
    "Perplexity": "How surprised a language model is by a text. Lower is better.",
    "TF-IDF": "Counts of words, in which rare words weigh more. With a linear model, it is the cheapest rival.",
    "Frozen base": "The base model as it came, without finetuning. Only a linear layer on top of it is trained.",
    "Vector": "What finetuning on one period changed in the base model. Vectors can be averaged, or merged.",
    "Backtest": "Each period is hidden in turn, and a model is made for it from the others: from both sides for a gap, "
    "and from earlier ones alone for the future.",
    "Gain": "How much better one model is than another. Positive is better, whatever the metric.",
    "Nearest": "The closest period's model.",
    "Interpolate": "A blend of the two periods on each side.",
    "Recent": "An average that favours the newest periods.",
    "Scale": "The closest period's vector, made stronger or weaker.",
    "Analogy": "The closest period's vector, moved by the change in language.",
    "Chosen": "What a backtest that never saw the period would have picked.",
    "Hidden vector": "The model that was trained on the period itself, which shows what its labels are worth.",
    "TD score": "Temporal degradation: the slope of a straight line through the scores, against the years between "
    "training and testing.",
    "R²": "How well a straight line fits, from 0 to 1.",
    "Cosine": "How alike two vectors are, up to 1.",
    "Pearson r": "How closely two quantities move together, from −1 to 1.",
    "UMAP": "A map on which similar vectors lie close.",
    "Soup": "An average of several periods' vectors.",
    "Tuned": "Chosen on labels from the target period, which you would not have. Those are other rows than the scored "
    "ones, so a tuned sum can lose.",
}


def terms_in(text: str) -> dict[str, str]:
    """The terms that a text uses, with their meanings."""
    return {term: meaning for term, meaning in _TERMS.items() if re.search(rf"\b{term}s?\b", text, re.IGNORECASE)}
