"""Statistical methods on arrays: resampling, intervals, p-values and order statistics."""
