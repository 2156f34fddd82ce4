"""The compiled engine and its arrays. Internal: callers outside bidshade use Shader."""
