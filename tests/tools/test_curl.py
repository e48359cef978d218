from pages import follow


def test_the_http_page_works_as_written(shell):
    follow("http", shell)
