"""The likelihood-weighted estimator: candidate estimates, averaged by their likelihoods."""
