# The demo: a classifier of security advisories, kept fresh. docs/pipeline.md describes every key.
# Edit, then run `dvc repro`. After adding, removing or renaming a task, run `tvec init .` first.
domain: cve

base: sentence-transformers/all-MiniLM-L6-v2

data:
  builtin: cve  # NIST's National Vulnerability Database; the descriptions are from MITRE's CVE list

tasks:
  weakness:
    kind: classification
    periods: ["2012", "2014", "2016", "2018"]
    test_periods: ["2013", "2015", "2017", "2019", "2020"]
    labels:
      CWE-79: script
      CWE-119: memory
      CWE-20: input
      CWE-200: exposure
      CWE-89: database
      CWE-22: path
      CWE-352: request
      CWE-287: login
    input_tokens: 64
    training:
      start: previous  # a series that is kept fresh; with experiments, the default is `base`
    data:
      max_rows: {train: 320, validation: 50, test: 160}
    experiments: [misalignment, similarity]

  # Raw text, for the analogy: the same encoder, as a masked language model.
  lm:
    periods: ["2018", "2020"]
    input_tokens: 32
    target_tokens: 32
    data:
      max_rows: {train: 128, validation: 32, test: 64}
