# The demo: a classifier of security advisories, kept fresh. docs/pipeline.md describes every key.
# Edit, then run `dvc repro`. After adding, removing or renaming a task, run `tvec init .` first.
domain: cve

base: sentence-transformers/all-MiniLM-L6-v2

data:
  builtin: cve  # NIST's National Vulnerability Database; the descriptions are from MITRE's CVE list

training:
  start: previous  # each period goes on from the vector before it

promote: baseline

tasks:
  weakness:
    kind: classification
    periods: ["2012", "2014", "2016", "2018"]
    test_periods: ["2020"]
    labels: &weaknesses
      CWE-79: script
      CWE-119: memory
      CWE-20: input
      CWE-200: exposure
      CWE-89: database
      CWE-22: path
      CWE-352: request
      CWE-287: login
    input_tokens: 48
    data:
      max_rows: {train: 400, validation: 160, test: 400}
    backtest: true
    experiments: [misalignment, similarity, layers]

  # What one would do without time vectors: finetune the base on the latest labelled year.
  stale:
    kind: classification
    periods: ["2018"]
    test_periods: ["2020"]
    labels: *weaknesses
    input_tokens: 48
    data:
      max_rows: {train: 400, validation: 160, test: 400}
    training: {start: base}

  lm:
    base:
      model: google-t5/t5-small
      revision: df1b051c49625cf57a3d0d8d3863ed4d13564fe4
    periods: ["2012", "2014", "2016", "2018"]
    test_periods: ["2020"]
    prompt: "lm:"
    input_tokens: 16
    target_tokens: 32
    data:
      max_rows: {train: 640, validation: 64, test: 96}
    training:
      max_examples: 640
      dropout: false  # one short epoch cannot overfit, and dropout is slow on a CPU
      batch_size: 8
      accumulation: 1
      learning_rate: 0.003
    experiments: [misalignment, similarity]
