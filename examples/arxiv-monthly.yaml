domain: science
base: {model: distilbert/distilgpt2}
data:
  path: ../arxiv-cs.jsonl.gz
  max_rows: {train: 24, validation: 4, test: 4}
training: {start: base, batch_size: 4, learning_rate: 0.002, dropout: false, max_examples: 64}
promote: always
evaluation: {precision: auto, steps: 2}

tasks:
  lm:
    periods: ["2016-01", "2016-02", "2016-03", "2016-04", "2016-05", "2016-06",
              "2017-01", "2017-02", "2017-03", "2017-04", "2017-05", "2017-06"]
    input_tokens: 32
    target_tokens: 32
    variants: [online]
    experiments: [seasonality, similarity, online]
