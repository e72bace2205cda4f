"""After `dvc repro`: one date that was trained on, one in a gap, and one in the future."""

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
