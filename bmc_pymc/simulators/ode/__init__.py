"""`solve_ode`: ordinary differential equations as native code, with forward sensitivities.

A solve records the user's right-hand side on a `Tape`, and LLVM compiles that tape in milliseconds.
The integrator is a kernel that is compiled once for each installation, and calls that code by its
address. `docs/backend.md` lists the modules.
"""
