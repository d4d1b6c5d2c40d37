"""The words that every other part shares. Data only: nothing here decides or does anything."""
