"""The shading policies, and the feature extraction, price grid and serve rate estimator that they share."""
