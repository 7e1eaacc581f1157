//! Comparisons, statistics and pictures of models.
