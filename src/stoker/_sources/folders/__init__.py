"""Trees of folders, whether local, remote or in an archive: their listings, classes and labels."""
