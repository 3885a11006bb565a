"""Standard benchmarks: the tasks of lm-eval, on our engine."""
