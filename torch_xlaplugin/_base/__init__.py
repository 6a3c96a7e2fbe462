"""What every other layer needs: settings, files, the extension, call sites and events."""
