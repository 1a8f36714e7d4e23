"""The dtypes of tensors, under one name each, and their sizes in bytes."""

ELEMENT_BYTES = {
    **dict.fromkeys(("float64", "int64"), 8),
    **dict.fromkeys(("float32", "int32"), 4),
    **dict.fromkeys(("float16", "bfloat16", "int16"), 2),
    **dict.fromkeys(("float8", "int8"), 1),
}

# torch spells a type in one way for collectives, and in another for operators' inputs.
_SPELLINGS = {
    "float64": ("double",),
    "float32": ("float",),
    "float16": ("half",),
    "bfloat16": ("bfloat16",),
    "float8": ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
    "int64": ("long", "long int", "__int64"),
    "int32": ("int",),
    "int16": ("short", "short int"),
    "int8": ("char", "byte", "signed char", "unsigned char", "bool"),
}
ELEMENT_OF_SPELLING = {spelling: element for element, spellings in _SPELLINGS.items() for spelling in spellings}

# A live tensor gives its type under torch's own name for it.
BYTES_OF_DTYPE = {**ELEMENT_BYTES, "complex128": 16, "complex64": 8, "uint8": 1, "bool": 1}
