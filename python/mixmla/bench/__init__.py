"""`mixmla bench`. docs/benchmark.md gives the usage and the method.

Workloads:        case, suites, options
Implementations:  implementation, mixmla_impl, pytorch_impl, peers, leaderboard
Measurement:      inputs, timing, roofline, read_kernel, decode, operations
Output:           report, text, plot
Entry point:      command
"""
