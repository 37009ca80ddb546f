# Times the R packages on data that run.py wrote. Usage: Rscript peers.R JOB FILE ROWS COLUMNS
# Prints one line per route: name, seconds per unit, and an answer to check (NA if it solves other data).
arguments <- commandArgs(TRUE)
rows <- as.integer(arguments[3])
columns <- as.integer(arguments[4])
values <- matrix(readBin(arguments[2], "double", rows * columns), rows, byrow = TRUE)
has <- function(package) suppressMessages(requireNamespace(package, quietly = TRUE))
elapsed <- function(expression) system.time(expression, gcFirst = FALSE)[["elapsed"]]
say <- function(route, seconds, answer) cat(sprintf("%s\t%.6g\t%.17g\n", route, seconds, answer))

report <- function(route, job, units = 1) {
  first <- elapsed(answer <- job())
  if (first > 10) return(say(route, first / units, answer))
  calls <- ceiling(0.3 / max(first, 1e-4))
  passes <- replicate(3, elapsed(for (i in seq_len(calls)) job()))
  say(route, min(passes) / calls / units, answer)
}

statistics <- list()
if (has("melt")) {
  control <- melt::el_control()
  # The compiled routine behind el_eval, without its argument checks: melt's fastest single solve.
  statistics$melt <- function(g) {
    melt:::compute_generic_EL(g, control@maxit_l, control@tol_l, control@th, numeric())$statistic
  }
}
if (has("gmm")) {
  statistics$gmm <- function(g) {
    multiplier <- gmm::getLamb(g, numeric(ncol(g)), type = "EL", method = "Wu")$lambda
    2 * sum(log1p(-g %*% multiplier))
  }
}

time_solves <- function() {
  for (route in names(statistics)) report(route, function() statistics[[route]](values))
  if (has("melt")) {
    # Its bootstrap is melt's only batched, multi-threaded solve.
    resamples <- max(10, 4e6 %/% length(values))
    threads <- as.integer(Sys.getenv("PEER_THREADS"))
    settings <- melt::el_control(b = resamples, nthreads = threads)
    fit <- melt::el_mean(values, numeric(columns))
    report(sprintf("melt bootstrap, %d threads", threads), units = resamples, function() {
      melt::elt(fit, rhs = numeric(columns), calibrate = "boot", control = settings)
      NA_real_
    })
  }
}

time_coverage <- function() {
  if (has("melt")) {
    report("melt", units = rows, function() {
      mean(apply(values, 1, function(g) statistics$melt(matrix(g))) <= qchisq(0.95, 1))
    })
  }
}

# Random-walk Metropolis, given the least-squares start and the best proposal for free.
time_posterior <- function() {
  if (!has("coda")) return()
  y <- values[, 1]
  x <- values[, -1]
  moments <- function(beta) x * as.vector(y - x %*% beta)
  start <- qr.solve(x, y)
  sandwich <- crossprod(moments(start) %*% solve(crossprod(x)))
  for (route in names(statistics)) {
    set.seed(1)
    log_density <- function(beta) -statistics[[route]](moments(beta)) / 2 + sum(dnorm(beta, 0, 10, log = TRUE))
    chain <- matrix(rnorm(20000 * ncol(x)), ncol = ncol(x)) %*% chol(2.38^2 / ncol(x) * sandwich)
    here <- start
    height <- log_density(here)
    seconds <- elapsed(for (i in seq_len(nrow(chain))) {
      proposed <- log_density(here + chain[i, ])
      if (proposed - height > -rexp(1)) {
        here <- here + chain[i, ]
        height <- proposed
      }
      chain[i, ] <- here
    })
    say(paste("Metropolis over", route), seconds / min(coda::effectiveSize(chain)), sd(chain[, 2]))
  }
}

two_threads <- function() melt::el_control(nthreads = as.integer(Sys.getenv("PEER_THREADS")))
regress <- function(logistic) {
  frame <- data.frame(y = values[, 1], values[, -1])
  if (logistic) return(melt::el_glm(y ~ ., binomial, frame, control = two_threads()))
  melt::el_lm(y ~ ., frame, control = two_threads())
}

time_intervals <- function(logistic) {
  if (!has("melt")) return()
  fit <- regress(logistic)
  report("melt", function() diff(melt::confint(fit)[1, ]))
}

# Regressions on the first regressor, the first two, and so on, each with its tests and intervals.
time_eight <- function() {
  if (!has("melt")) return()
  report("melt", function() {
    for (last in 2:ncol(values)) {
      fit <- melt::el_lm(X1 ~ ., data.frame(values[, 1:last]), control = two_threads())
      ends <- melt::confint(fit)
    }
    diff(ends[2, ])
  })
}

# The columns are y, two endogenous regressors, and the instruments.
time_iv <- function(interval) {
  if (!has("gmm")) return()
  suppressMessages(library(gmm))
  y <- values[, 1]
  x <- values[, 2:3]
  z <- values[, -(1:3)]
  start <- qr.solve(qr.fitted(qr(cbind(1, z)), cbind(1, x)), y)
  frame <- data.frame(y, a = x[, 1], b = x[, 2], z)
  instruments <- reformulate(names(frame)[-(1:3)])
  estimate <- function() do.call("gel", list(y ~ a + b, instruments, start, data = frame, type = "EL", optlam = "Wu"))
  if (!interval) return(report("gmm", function() coef(estimate())[2]))
  fit <- estimate()
  report("gmm", function() confint(fit, parm = 2, type = "invLR")$test[1])
}

# The columns are the time, the event, and the mean to test.
time_censored <- function() {
  if (!has("kmc")) return()
  deviation <- list(f = function(t) t - values[1, 3])
  report("kmc", function() kmc::kmc.solve(values[, 1], values[, 2], deviation, using.C = TRUE)[[3]])
}

invisible(switch(arguments[1],
  solve = time_solves(),
  coverage = time_coverage(),
  posterior = time_posterior(),
  mean = if (has("melt")) report("melt", function() melt::confint(melt::el_mean(values, 1))[1]),
  tests = if (has("melt")) report("melt", function() melt::sigTests(regress(FALSE))$statistic[1]),
  eight = time_eight(),
  linear = time_intervals(FALSE),
  logistic = time_intervals(TRUE),
  censored = time_censored(),
  iv = time_iv(FALSE),
  iv_interval = time_iv(TRUE)
))
