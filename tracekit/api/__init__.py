"""The library's functions and the objects that they return. They only wrap the packages below."""
