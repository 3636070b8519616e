// Keeps a growing region scrolled to its end, until the reader scrolls away from it.

import { useLayoutEffect, useRef } from "./vendor/preact-hooks.js";

const END_TOLERANCE_PX = 2; // Scroll positions are fractional.
const RESUME_DISTANCE_PX = 48;

/**
 * While `state.following`, scroll the element of `scroller` to its end after each render. Scrolling
 * up clears that flag, scrolling down to the end sets it if `canFollow`, and both call `onChange`.
 */
export function useFollowing(state, onChange, canFollow = true) {
  const scroller = useRef();
  const lastTop = useRef(0);
  const getDistanceToEnd = ({ scrollHeight, scrollTop, clientHeight } = scroller.current) =>
    scrollHeight - scrollTop - clientHeight;

  function setFollowing(following) {
    if (following === state.following) return;
    state.following = following;
    onChange();
  }

  function onScroll() {
    const movement = scroller.current.scrollTop - lastTop.current;
    lastTop.current += movement;
    if (movement < 0 && getDistanceToEnd() > END_TOLERANCE_PX) setFollowing(false);
    if (movement > 0 && getDistanceToEnd() < RESUME_DISTANCE_PX) setFollowing(canFollow);
  }

  /** Scroll without changing `state.following`. */
  function scrollBy(distance) {
    if (distance) scroller.current.scrollTop += distance;
    lastTop.current = scroller.current.scrollTop;
  }

  const followOnlyIfAtEnd = () => setFollowing(canFollow && getDistanceToEnd() <= END_TOLERANCE_PX);
  const scrollToEndIfFollowing = () => scrollBy(state.following ? getDistanceToEnd() : 0);

  if (scroller.current) onScroll(); // A render can precede the scroll event.
  useLayoutEffect(scrollToEndIfFollowing);
  useLayoutEffect(() => {
    const observer = new ResizeObserver(() => state.following && scrollToEndIfFollowing());
    observer.observe(scroller.current);
    return () => observer.disconnect();
  }, []);
  return { scroller, onScroll, scrollBy, setFollowing, followOnlyIfAtEnd };
}
