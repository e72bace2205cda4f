# The demo: how fast a model of security advisories goes stale. docs/pipeline.md describes every key.
# Edit, then run `dvc repro`. After adding, removing or renaming a task, run `tvec init .` first.
domain: cve

base:
  model: google-t5/t5-small
  revision: df1b051c49625cf57a3d0d8d3863ed4d13564fe4

data:
  builtin: cve  # NIST's National Vulnerability Database; the descriptions are from MITRE's CVE list

training:
  method: lora  # `full` finetunes every weight, as the paper does for t5-small
  lora: {rank: 8, alpha: 32, dropout: 0.1, targets: [q, v]}
  dropout: false  # one short epoch cannot overfit, and dropout is slow on a CPU
  epochs: 1
  batch_size: 8
  accumulation: 1
  learning_rate: 0.003

evaluation:
  precision: auto  # bf16 where the hardware has it

tasks:
  weakness:
    kind: classification
    periods: ["2012", "2014", "2016", "2018"]
    test_periods: ["2020"]
    prompt: "weakness: "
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
    data:
      max_rows: {train: 960, validation: 160, test: 320}
      balance: true
    variants: []
    experiments: [misalignment, similarity, layers]

  lm:
    kind: lm
    periods: ["2012", "2014", "2016", "2018", "2020"]
    prompt: "lm:"
    input_tokens: 16
    target_tokens: 32
    data:
      max_rows: {train: 640, validation: 64, test: 96}
    training:
      max_examples: 640
    variants: []
    experiments: [misalignment, similarity]
