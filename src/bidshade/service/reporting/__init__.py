"""The service's statistics, experiment results, health problems and Prometheus metrics."""
