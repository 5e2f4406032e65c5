"""Models that run in this process, on CTranslate2 or torch."""
