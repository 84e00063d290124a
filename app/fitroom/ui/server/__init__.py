"""The Server page, and the app's presence outside its window."""
