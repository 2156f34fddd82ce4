"""The default policy, `landscape`: surplus maximisation under a win curve that is learned online on a price grid."""
