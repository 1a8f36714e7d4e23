"""The rules that give each allocation its category, where they belong to no one framework."""
