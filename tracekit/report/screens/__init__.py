"""What each command shows, as blocks that can be drawn for a terminal, as Markdown or as HTML."""
