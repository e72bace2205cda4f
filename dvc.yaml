# Generated from params.yaml, format 3. After adding, removing or renaming a task there, run `tvec init .`
stages:
  configure:
    cmd: tvec stage configure
    outs:
    - outputs/settings:
        cache: false
    params:
    - params.yaml:
  base:
    cmd: tvec stage base
    deps:
    - outputs/settings/base.json
    outs:
    - outputs/base
  split-weakness:
    cmd: tvec stage split weakness
    deps:
    - outputs/settings/weakness.split.json
    outs:
    - outputs/splits/weakness
  train-weakness:
    cmd: tvec stage train weakness
    deps:
    - outputs/settings/weakness.train.json
    - outputs/base
    - outputs/settings/weakness.periods.json
    - outputs/splits/weakness
    outs:
    - outputs/vectors/weakness:
        persist: true
  evaluate-weakness:
    cmd: tvec stage evaluate weakness
    deps:
    - outputs/settings/weakness.score.json
    - outputs/base
    - outputs/splits/weakness
    - outputs/vectors/weakness
    outs:
    - outputs/results/weakness/scores.csv
    - outputs/results/weakness/metrics.json
  experiment-weakness:
    foreach: ${tasks.weakness.experiments}
    do:
      cmd: tvec stage experiment weakness ${item}
      deps:
      - outputs/settings/weakness.score.json
      - outputs/base
      - outputs/splits/weakness
      - outputs/vectors/weakness
      - outputs/settings/weakness.sweeps.json
      - outputs/results/weakness/scores.csv
      - outputs/vectors/lm
      outs:
      - outputs/results/weakness/${item}.json
  split-lm:
    cmd: tvec stage split lm
    deps:
    - outputs/settings/lm.split.json
    outs:
    - outputs/splits/lm
  train-lm:
    foreach: ${tasks.lm.periods}
    do:
      cmd: tvec stage train lm ${item}
      deps:
      - outputs/settings/lm.train.json
      - outputs/base
      - outputs/splits/lm/${item}/train.jsonl
      outs:
      - outputs/vectors/lm/${item}
  evaluate-lm:
    cmd: tvec stage evaluate lm
    deps:
    - outputs/settings/lm.score.json
    - outputs/base
    - outputs/splits/lm
    - outputs/vectors/lm
    outs:
    - outputs/results/lm/scores.csv
    - outputs/results/lm/metrics.json
  register:
    cmd: tvec stage register
    deps:
    - outputs/settings/all.json
    - outputs/vectors/weakness
    - outputs/vectors/lm
    - outputs/results/weakness
    - outputs/results/lm
    outs:
    - mlruns/pipeline.json:
        cache: false
        persist: true
    - outputs/report.html
    - outputs/report-figures
metrics:
- outputs/results/weakness/metrics.json
- outputs/results/lm/metrics.json
plots:
- outputs/results/weakness/scores.csv:
    template: heatmap
    x: eval_period
    y: train_period
    title: weakness
- outputs/results/lm/scores.csv:
    template: heatmap
    x: eval_period
    y: train_period
    title: lm
