"""Files and folders behind a URL. Each scheme's library is an extra, and is imported only for such a URL."""
