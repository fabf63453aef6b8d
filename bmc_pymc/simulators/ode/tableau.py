"""The coefficients of the Runge-Kutta method of order 5 by Dormand and Prince.

They are those of Hairer, Nørsett and Wanner, Solving Ordinary Differential Equations I, sections
II.5 and II.6. Stage 0 is the slope at the start of the step, and stage 6 the slope at its end.
"""

# The times of stages 1 to 6, as fractions of the step.
STAGE_TIMES = (1 / 5, 3 / 10, 4 / 5, 8 / 9, 1.0, 1.0)
SOLUTION_WEIGHTS = (35 / 384, 0.0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84)
# The weights of the earlier stages in the states of stages 1 to 6.
STAGE_WEIGHTS = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    SOLUTION_WEIGHTS,
)
ERROR_WEIGHTS = (71 / 57600, 0.0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)
# The weights of the quartic term that the interpolant adds to the cubic Hermite polynomial.
QUARTIC_WEIGHTS = (
    -12715105075 / 11282082432,
    0.0,
    87487479700 / 32700410799,
    -10690763975 / 1880347072,
    701980252875 / 199316789632,
    -1453857185 / 822651844,
    69997945 / 29380423,
)
