"""The fields that a user can ask for, and how those that are not stored follow from those that are."""
