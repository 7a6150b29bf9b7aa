"""The declaration of every option, and the settings file."""
