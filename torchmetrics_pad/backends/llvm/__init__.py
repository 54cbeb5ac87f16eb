"""The CPU backend, which generates vectorized loops as LLVM IR and compiles them on first use."""
