// The Lotka-Volterra model of `declare_lynx_hare` in ode_cases.py. The first time is 0.
functions {
  vector compute_rates(real t, vector state, real alpha, real beta, real gamma, real delta) {
    return [(alpha - beta * state[2]) * state[1], (delta * state[1] - gamma) * state[2]]';
  }
}
data {
  int<lower=2> row_count;
  array[row_count] real time;
  vector<lower=0>[row_count] hare;
  vector<lower=0>[row_count] lynx;
  int<lower=0, upper=1> uses_bdf;
  real<lower=0> rtol;
  real<lower=0> atol;
  int<lower=1> max_step_count;
}
parameters {
  real<lower=0> alpha;
  real<lower=0> beta;
  real<lower=0> gamma;
  real<lower=0> delta;
  real<lower=0> hare_0;
  real<lower=0> lynx_0;
  real<lower=0> sigma_hare;
  real<lower=0> sigma_lynx;
}
model {
  array[row_count] vector[2] states;
  states[1] = [hare_0, lynx_0]';
  if (uses_bdf) {
    states[2:] = ode_bdf_tol(compute_rates, states[1], 0, time[2:], rtol, atol, max_step_count,
                             alpha, beta, gamma, delta);
  } else {
    states[2:] = ode_rk45_tol(compute_rates, states[1], 0, time[2:], rtol, atol, max_step_count,
                              alpha, beta, gamma, delta);
  }
  {alpha, gamma} ~ normal(1, 0.5);
  {beta, delta} ~ normal(0.05, 0.05);
  {hare_0, lynx_0} ~ lognormal(log(10), 1);
  {sigma_hare, sigma_lynx} ~ lognormal(-1, 1);
  hare ~ lognormal(log(states[:, 1]), sigma_hare);
  lynx ~ lognormal(log(states[:, 2]), sigma_lynx);
}
