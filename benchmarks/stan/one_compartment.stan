// The model of `declare_one_compartment` in ode_cases.py. All times are positive.
functions {
  vector compute_rate(real t, vector state, real k_a, real K_m, real V_m) {
    return [15 * k_a * exp(-k_a * t) - V_m / 2 * state[1] / (K_m + state[1])]';
  }
}
data {
  int<lower=1> row_count;
  array[row_count] real time;
  vector<lower=0>[row_count] concentration;
  int<lower=0, upper=1> uses_bdf;
  real<lower=0> rtol;
  real<lower=0> atol;
  int<lower=1> max_step_count;
}
transformed data {
  vector[1] initial_state = [0]';
}
parameters {
  real<lower=0> k_a;
  real<lower=0> K_m;
  real<lower=0> V_m;
  real<lower=0> sigma;
}
model {
  array[row_count] vector[1] states;
  if (uses_bdf) {
    states = ode_bdf_tol(compute_rate, initial_state, 0, time, rtol, atol, max_step_count,
                         k_a, K_m, V_m);
  } else {
    states = ode_rk45_tol(compute_rate, initial_state, 0, time, rtol, atol, max_step_count,
                          k_a, K_m, V_m);
  }
  {k_a, K_m, V_m, sigma} ~ cauchy(0, 1);
  concentration ~ lognormal(log(states[:, 1]), sigma);
}
