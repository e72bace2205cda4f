"""After `dvc repro`: the models for three dates, then the stale model against the resolved one on an untrained year."""

import sys
import warnings

import registry

ADVISORY = "SQL injection vulnerability in login.php allows remote attackers to run SQL commands via the id parameter."

warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
print(f"Text: {ADVISORY}")
for query in ("weakness, 2014", "weakness, 2015", "weakness, 2020"):
    print(flush=True)
    found = registry.resolve(query)
    print(found.plan)
    print(f"  Prediction: {found.predict([ADVISORY])[0]}")

result = found.score("outputs/splits/weakness/2020/test.jsonl", against=registry.resolve("stale, 2018"))
print(f"\nMacro F1 on {result.rows} advisories of 2020, a year that nothing was trained on:")
print(f"  always the commonest label          {result.baseline:5.1f}")
print(f"  the stale model, finetuned on 2018  {result.against:5.1f}")
print(f"  the resolved model                  {result.score:5.1f}, a gain of {result.gain}")
