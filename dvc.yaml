# Generated from params.yaml. After adding, removing or renaming a task there, run `tvec init .`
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
    - outputs/splits/weakness/labels.json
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
      outs:
      - outputs/results/weakness/${item}.json
  backtest-weakness:
    cmd: tvec stage backtest weakness
    deps:
    - outputs/settings/weakness.score.json
    - outputs/base
    - outputs/splits/weakness
    - outputs/vectors/weakness
    - outputs/settings/weakness.backtest.json
    outs:
    - outputs/results/weakness/backtest.json
  split-stale:
    cmd: tvec stage split stale
    deps:
    - outputs/settings/stale.split.json
    outs:
    - outputs/splits/stale
  train-stale:
    foreach: ${tasks.stale.periods}
    do:
      cmd: tvec stage train stale ${item}
      deps:
      - outputs/settings/stale.train.json
      - outputs/base
      - outputs/splits/stale/labels.json
      - outputs/splits/stale/${item}/train.jsonl
      outs:
      - outputs/vectors/stale/${item}
  evaluate-stale:
    cmd: tvec stage evaluate stale
    deps:
    - outputs/settings/stale.score.json
    - outputs/base
    - outputs/splits/stale
    - outputs/vectors/stale
    outs:
    - outputs/results/stale/scores.csv
    - outputs/results/stale/metrics.json
  base-lm:
    cmd: tvec stage base lm
    deps:
    - outputs/settings/lm.base.json
    outs:
    - outputs/bases/lm
  split-lm:
    cmd: tvec stage split lm
    deps:
    - outputs/settings/lm.split.json
    outs:
    - outputs/splits/lm
  train-lm:
    cmd: tvec stage train lm
    deps:
    - outputs/settings/lm.train.json
    - outputs/bases/lm
    - outputs/splits/lm/labels.json
    - outputs/settings/lm.periods.json
    - outputs/splits/lm
    outs:
    - outputs/vectors/lm:
        persist: true
  evaluate-lm:
    cmd: tvec stage evaluate lm
    deps:
    - outputs/settings/lm.score.json
    - outputs/bases/lm
    - outputs/splits/lm
    - outputs/vectors/lm
    outs:
    - outputs/results/lm/scores.csv
    - outputs/results/lm/metrics.json
  experiment-lm:
    foreach: ${tasks.lm.experiments}
    do:
      cmd: tvec stage experiment lm ${item}
      deps:
      - outputs/settings/lm.score.json
      - outputs/bases/lm
      - outputs/splits/lm
      - outputs/vectors/lm
      - outputs/settings/lm.sweeps.json
      - outputs/results/lm/scores.csv
      outs:
      - outputs/results/lm/${item}.json
  report:
    cmd: tvec stage report
    deps:
    - outputs/settings/all.json
    - outputs/results/weakness
    - outputs/results/stale
    - outputs/results/lm
    outs:
    - outputs/report.html
  register:
    cmd: tvec stage register
    deps:
    - outputs/settings/all.json
    - outputs/vectors/weakness
    - outputs/vectors/stale
    - outputs/vectors/lm
    - outputs/results/weakness
    - outputs/results/stale
    - outputs/results/lm
    - outputs/report.html
    outs:
    - mlruns/pipeline.json:
        cache: false
        persist: true
metrics:
- outputs/results/weakness/metrics.json
- outputs/results/stale/metrics.json
- outputs/results/lm/metrics.json
plots:
- outputs/results/weakness/scores.csv:
    template: heatmap
    x: eval_period
    y: train_period
    title: weakness
- outputs/results/stale/scores.csv:
    template: heatmap
    x: eval_period
    y: train_period
    title: stale
- outputs/results/lm/scores.csv:
    template: heatmap
    x: eval_period
    y: train_period
    title: lm
