"""Row sources, each of which reads one input format as chunks of unparsed columns."""
