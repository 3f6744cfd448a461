"""The service as one caller may use it. What comes out is already what that caller may see."""
