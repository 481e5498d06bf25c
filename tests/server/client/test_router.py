from core.server.client.router import Router


def test_requests_follow_their_prefix_until_its_dp_rank_is_much_busier():
    router, stem, other = Router(3), list(range(40)), list(range(1, 41))
    assert [router.route(prompt) for prompt in ([1], other, stem)] == [0, 1, 2]
    assert [router.route([*stem, n]) for n in range(6)] == [2, 2, 2, 2, 0, 0]
    router.release(1)
    assert (router.route([2]), router.route(other)) == (1, 1)
