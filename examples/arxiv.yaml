domain: science
base: {model: google-t5/t5-small}
data:
  path: ../arxiv-cs.jsonl.gz
training: {start: base, learning_rate: 0.003, dropout: false}
promote: always
evaluation: {precision: auto}

tasks:
  category:
    kind: classification
    periods: ["2012", "2014", "2016", "2018"]
    prompt: "category: "
    labels: {cs.NI: network, cs.DS: algorithm, cs.CL: language, cs.CR: security, cs.LO: logic, cs.SI: social}
    input_tokens: 64
    data: {max_rows: {train: 480, validation: 96, test: 192}, balance: true}
  lm:
    periods: ["2012", "2014", "2016", "2018"]
    prompt: "lm:"
    input_tokens: 16
    target_tokens: 32
    data: {max_rows: {train: 120, validation: 24, test: 32}}
    training: {max_examples: 480}
  title:
    kind: summarization
    periods: ["2012", "2018"]
    prompt: "summarize: "
    input_tokens: 96
    target_tokens: 24
    data: {max_rows: {train: 160, validation: 16, test: 48}}
    training: {method: full, learning_rate: 0.0008}
    experiments: [swaps, layers]
